# TON_IoT's train and test set, which has no timestamps: a random split, with duplicates removed.
labels: original
split: {by: random}
optimiser: {epochs: 30, balance: 0}
