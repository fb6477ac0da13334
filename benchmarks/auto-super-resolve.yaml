# auto against windows, both with the setting that won for windows in super-resolve.yaml.
task: super-resolve
patch: 256
model: espcn
model_options: {widths: [16, 16]}
methods: [auto, windows]
baselines: [windows]
seconds: 15
threads: 1
jobs: 2
ladder: [0.6, 1.5]
tries: [{lr: 3.0e-3, batch_size: 8}]
