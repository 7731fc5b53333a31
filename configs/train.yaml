# The settings of `edgeward train --config`, with their defaults. An empty value is resolved from the model and
# the data. docs/training.md explains the settings, and docs/models.md the models.

seed: 0
labels: kit              # kit maps a data set's labels to Edgeward's classes; original keeps them
groups: {}               # if set, the only attack classes, with their labels (lower case, hyphens): {dos: [dos-*]}
false_positive_rate: 0.02  # the maximum that the threshold may allow on benign validation flows
threshold:               # a fixed threshold, which overrides false_positive_rate
baselines: true          # also train LightGBM on the same split
alone:                   # classify each flow in isolation: no neighbours, history or context

window:
  seconds: 1
  max_flows: 4096        # per window; lowered automatically for a short recording

features:
  include:               # in addition to the portable features: [stats.*, src_port]
  exclude: []            # such as [dst_port, "*_hours"]
  context:               # whether to use the rolling counts for devices, pairs and services
  drift: 0.5             # a count whose correlation with time exceeds this is excluded; 1 keeps all
  importance:            # the cumulative forest importance that the selected features must reach
  most:                  # the maximum number of features
  scaling:               # min-max or z-score
  log: true              # apply a signed logarithm before scaling

split:
  by: auto               # time, time-per-class, capture or random
  test: 0.3              # the fraction of flows in the test partition
  validation: 0.15       # the fraction of the other flows, taken in scattered segments
  held_out: []           # the test files of a split by capture; by default the last file
  keep_duplicates: false # applies to a random split

optimiser:
  epochs: 40
  patience: 6            # epochs without a lower validation loss before early stopping
  epoch_flows: 65536     # the approximate maximum number of flows per epoch
  batch_flows: 512
  learning_rate: 0.004
  steps: []              # epochs at which the rate is divided by 10; if empty, it halves on a plateau
  weight_decay: 0.00001
  gradient_norm: 5       # gradients are clipped to this norm
  averaging: 0.99        # the decay of the moving average of the weights
  balance: 0.25          # a class's loss weight is (1 / its frequency) to this power
  context_noise: 0.4     # the fraction of training flows that get another flow's context
  oversample: none       # random or smote
  precision: auto        # 32-true, bf16-mixed or 16-mixed

dimk_gcn: {width: 64, heads: 2, blocks: 2, channels: 3, attention_depth: 4, memory: 16, dropout: 0.1}
similarity_graph:
  neighbours: 8          # the maximum number of neighbours of a flow
  reach: 16              # the number of flows on each side that are candidates
  threshold: 0.9         # the cosine similarity that a neighbour must exceed
  steps: 4               # the number of windows that the GRU reads

edge_sage: {width: 64, node_width: 32, layers: 3, dropout: 0.2}
endpoint_graph:
  neighbours: 16         # the maximum number of flows that an endpoint aggregates in a window
  nodes: role            # node features: role (with the port), address, or ones

aglcnet: {width: 64, heads: 2, layers: 2, memory: 16, dropout: 0.2}
device_graph:
  neighbours: 8          # the number of most recent peers that a device keeps
  steps: 4               # the number of windows that the LSTM and the CNN read
  horizon_seconds: 300   # the time over which an edge's flow and byte counts decay
  alpha: 0.5             # in an edge's weight: the coefficient of its flow count
  beta: 0.1              # the coefficient of its byte count
  gamma: 0.5             # the coefficient of its protocol

mhpn: {width: 64, channels: 16, memory: 16, scale: 12, margin: 0.1}
