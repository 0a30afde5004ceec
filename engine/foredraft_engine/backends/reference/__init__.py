"""Plain torch in float32: the oracle for the fast back ends. It is not row-invariant."""
