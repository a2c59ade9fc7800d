"""Generation: one engine that schedules requests, and the back ends that run the model."""
