"""This package implements `dot_product_attention`."""
