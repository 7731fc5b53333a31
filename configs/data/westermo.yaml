# Westermo's three flow tables, with their own columns: the last 40% is the test partition.
labels: original
home_networks: [198.18.0.0/15]
split: {by: time, test: 0.4}
features: {include: [stats.*]}
optimiser: {context_noise: 0}  # the test partition has the same few hosts, and no restart
