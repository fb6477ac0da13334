# mge against plain with seven seeds, both with the setting that won for plain in inpaint.yaml.
task: inpaint
patch: 128
model: unet
model_options: {widths: [8, 16, 32]}
methods: [mge]
seconds: 15
seeds: 7
threads: 1
jobs: 2
ladder: [0.5, 2]
tries: [{lr: 5.0e-3, batch_size: 1}]
