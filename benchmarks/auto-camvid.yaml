# auto against progressive, both with the setting that won for progressive in camvid.yaml.
methods: [auto, progressive]
baselines: [progressive]
ignore_index: 11
seconds: 60
threads: 1
jobs: 2
ladder: [0.7, 1.3]
tries: [{lr: 1.5e-3, batch_size: 4}]
