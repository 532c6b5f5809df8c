"""The Delays page and the REST API, served by the API server under ``/delays``."""
