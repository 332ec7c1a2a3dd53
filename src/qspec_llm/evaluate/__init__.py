"""Quality at each precision, on lm-evaluation-harness's tasks and scores."""
