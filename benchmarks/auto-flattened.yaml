# auto on the model of imagenette-fusion.yaml. All arms have the setting that won for mrmf there.
model: benchmarks/networks.py:flattened
methods: [auto, progressive, mrmf]
baselines: [progressive, mrmf]
seconds: 60
threads: 1
jobs: 2
ladder: [0.7, 1.3]
tries: [{lr: 2.5e-3}]
