# AGLCNet under the field protocol: the data must support a split by time.
split: {by: time}
false_positive_rate: 0.02
aglcnet:
  layers: 2              # 0: no graph attention
  lstm: true
  cnn: true
