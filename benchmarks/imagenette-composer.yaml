# imagenette128: progressive at 60 s against the default ramp of Composer's progressive resizing.
methods: [progressive]
define:
  # Half size for 50% of the steps, then a ramp to full size at 80%, written as shares of time.
  composer:
    name: progressive
    factors: [2, 1.6, 1.3333, 1.1429, 1]
    shares: [0.25, 0.09, 0.13, 0.13, 0.40]
baselines: [composer]
seconds: 60
threads: 1
jobs: 2
tune_at: 1.5
ladder: [1.5, 2, 3]
tries:
  composer: [{lr: 1.5e-3}, {lr: 2.7e-3}, {lr: 4.8e-3}]
  progressive: [{lr: 2.4e-3}, {lr: 4.0e-3}, {lr: 6.5e-3}]
