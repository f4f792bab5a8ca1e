"""The fitted model and prediction. The estimators that produce a model are in `estimators`."""
