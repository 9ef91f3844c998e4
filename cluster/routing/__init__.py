"""The router: it places requests on replicas and drives their steps."""
