"""Labels, times, text and JSON, as people write them and as we show them."""
