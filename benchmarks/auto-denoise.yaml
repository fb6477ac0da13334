# auto against windows, both with the setting that won for windows in denoise.yaml.
task: denoise
patch: 128
model: resnet
model_options: {width: 8, depth: 3}
methods: [auto, windows]
baselines: [windows]
seconds: 15
threads: 1
jobs: 2
ladder: [0.6, 1.5]
tries: [{lr: 1.2e-2, batch_size: 8}]
