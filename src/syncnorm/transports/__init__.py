"""Moving small tensors between ranks. A transport knows nothing of statistics."""
