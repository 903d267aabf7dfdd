"""Decides which tokens each step computes, and in which slots and pages. It imports no JAX."""
