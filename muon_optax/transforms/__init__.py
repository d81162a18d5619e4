"""The Optax transformations, one a file.

`muon` chains the pieces `clipping`, `decay`, `muon_split`, `adam` and `learning_rate` (with
`hyperball`), and `fast` chooses its options. `lookahead`, `qk_clip` and `averaging` follow it, and
`master_weights` and `skipping` wrap it. What they share is in `chain` (routes, resolved once),
`options` and `schedules` (arguments), and `state`, `metrics` and `conversion` (their states).
"""
