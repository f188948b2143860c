"""The validated input of a run: matrix, designs and cross-validation splits. Nothing is fitted here."""
