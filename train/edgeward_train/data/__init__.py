"""Labelled flows for training: their storage, index, splits and samples."""
