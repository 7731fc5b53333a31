# Captures given as FILE=LABEL: the last 30% of each file is the test partition.
labels: original
split: {by: time-per-class}
