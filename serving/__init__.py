"""Holds the HTTP and gRPC servers and the CLI, which translate requests and run no model code."""
