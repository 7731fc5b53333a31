# DIMK-GCN under the field protocol: the data must support a split by time.
split: {by: time}
false_positive_rate: 0.02
dimk_gcn:
  attention_depth: 4     # 0: no attention across features
  gat: true              # false: graph convolutions only
  channels: 3            # 1: a plain GCN; 0: graph attention only
  gru: true              # false: no memory of earlier windows
