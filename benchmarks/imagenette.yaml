# imagenette128: auto and progressive at 60 s against tuned plain.
methods: [auto, progressive]
seconds: 60
threads: 1
jobs: 2
tune_at: 3
ladder: [2, 3, 4, 5]
tries:
  plain:
    - {lr: 7.0e-4, batch_size: 32}
    - {lr: 1.2e-3, batch_size: 32}
    - {lr: 2.0e-3, batch_size: 32}
    - {lr: 1.0e-3, batch_size: 16}
  auto: &coarse
    - {lr: 1.7e-3, batch_size: 32}
    - {lr: 2.4e-3, batch_size: 32}
    - {lr: 3.4e-3, batch_size: 32}
    - {lr: 3.4e-3, batch_size: 48}
  progressive: *coarse
