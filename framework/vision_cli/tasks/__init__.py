"""What is specific to classification: the loss, the metrics and how outputs are read."""
