"""Plans and layouts as people read them."""
