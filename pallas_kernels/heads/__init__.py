"""Turns the joint projection of grouped-query attention into queries and cache rows."""
