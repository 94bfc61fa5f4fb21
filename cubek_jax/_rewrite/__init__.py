"""Rewrites jaxprs: it recognises attention, and fuses each call with its neighbours."""
