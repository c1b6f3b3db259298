"""The dashboard and the prediction server."""
