"""Makes compile caches: `bake` without a GPU, `warm` with one. runtime/ decides on their use."""
