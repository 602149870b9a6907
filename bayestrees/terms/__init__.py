"""The terms of the additive model. They know no likelihood."""
