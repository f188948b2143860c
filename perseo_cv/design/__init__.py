"""Model formulas, and the design matrices, orthonormal bases and contrasts that are built from them."""
