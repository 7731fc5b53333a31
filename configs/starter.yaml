# The settings with which scripts/build-starter trains the packaged bundle.
threshold: 0.9
baselines: false
features:
  exclude: ["*_hours"]  # most simulated sites last half an hour, so these counts never converge
  drift: 1
  importance: 1
split:
  by: time
  test: 0.1
  validation: 0.04
optimiser:
  epochs: 14
  epoch_flows: 1000000
  batch_flows: 2048
  steps: [10, 13]
  balance: 0
  context_noise: 0  # only context features identify a scan or a flood
aglcnet:
  width: 32
  layers: 1
  dropout: 0.4
  waves: 0
device_graph:
  neighbours: 4
