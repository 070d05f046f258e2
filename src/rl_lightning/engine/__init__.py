"""The LightningModule under every algorithm: stepping, reporting and resuming."""
