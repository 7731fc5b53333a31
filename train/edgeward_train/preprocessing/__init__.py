"""Everything between a labelled data set and training: defaults, feature selection and graph samples."""
