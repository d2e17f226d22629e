"""Python handlers, as an application writes them. `destinations/handler/` runs them."""
