import gc

# Before torch is imported: the default spends much of an import or a compilation on collecting.
gc.set_threshold(100_000)
