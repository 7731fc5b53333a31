# MHPN under the field protocol: the data must support a split by time.
split: {by: time}
false_positive_rate: 0.02
mhpn:
  reads:                 # both, bytes or statistics; by default both if the flows have bytes
  fcn: true              # false: the upper branch uses pooling, like the lower branch
