# imagenette128: progressive at 60 s against tuned plain.
methods: [progressive]
seconds: 60
threads: 1
jobs: 2
tune_at: 3
ladder: [2, 3, 4, 5]
tries:
  plain:
    - {lr: 1.2e-3, batch_size: 32}
    - {lr: 2.4e-3, batch_size: 32}
    - {lr: 4.8e-3, batch_size: 32}
    - {lr: 1.7e-3, batch_size: 16}
  progressive:
    - {lr: 2.4e-3, batch_size: 32}
    - {lr: 4.0e-3, batch_size: 32}
    - {lr: 6.5e-3, batch_size: 32}
    - {lr: 4.8e-3, batch_size: 48}
