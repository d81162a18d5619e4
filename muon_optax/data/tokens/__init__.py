"""From rows to token batches: tokenizing, objectives, packing and prefetching."""
