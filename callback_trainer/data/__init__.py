"""Sources of batches: their order, seeds and place, counting them, moving them to the device."""
