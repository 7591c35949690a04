"""Write, unpack and verify the package of a submission."""
