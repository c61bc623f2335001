"""From the files of a model to weights on a back end."""
