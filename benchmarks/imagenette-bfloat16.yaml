# imagenette128 on a CPU with bfloat16, which every arm then chooses. Its steps are faster than those
# of imagenette.yaml, and it tries higher rates.
methods: [auto, progressive]
seconds: 60
threads: 1
jobs: 2
tune_at: 3
ladder: [2, 3, 4, 5]
tries:
  plain:
    - {lr: 1.2e-3, batch_size: 32}
    - {lr: 2.0e-3, batch_size: 32}
    - {lr: 3.4e-3, batch_size: 32}
    - {lr: 1.4e-3, batch_size: 16}
  auto: &coarse
    - {lr: 2.0e-3, batch_size: 32}
    - {lr: 3.4e-3, batch_size: 32}
    - {lr: 5.0e-3, batch_size: 32}
    - {lr: 4.0e-3, batch_size: 64}
  progressive: *coarse
