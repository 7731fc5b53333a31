# The edge-feature GraphSAGE under the field protocol: the data must support a split by time.
split: {by: time}
false_positive_rate: 0.02
edge_sage:
  layers: 3              # 2 in E-GraphSAGE
  own_features: true     # false in E-GraphSAGE
endpoint_graph:
  nodes: role            # ones in E-GraphSAGE
