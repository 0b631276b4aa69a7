"""The pages. They hold no data: their scripts ask the API for it."""
