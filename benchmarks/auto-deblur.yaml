# auto against windows, both with the setting that won for windows in deblur.yaml.
task: deblur
patch: 128
model: unet
model_options: {widths: [8, 16, 32]}
methods: [auto, windows]
baselines: [windows]
seconds: 15
threads: 1
jobs: 2
ladder: [0.6, 1.5]
tries: [{lr: 5.0e-3, batch_size: 8}]
