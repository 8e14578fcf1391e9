"""An output layer and its loss without the logits: in chunks of rows, or sharded by class."""
