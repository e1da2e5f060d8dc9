"""Trains a DFlash2 drafter on a target's own answers. `cargo xtask train` runs it."""
