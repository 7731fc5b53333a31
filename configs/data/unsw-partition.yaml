# UNSW-NB15's partition, which has no timestamps or addresses: a random split, with its own columns.
labels: original
false_positive_rate: 0.05
split: {by: random, keep_duplicates: true}
optimiser: {epochs: 20}
