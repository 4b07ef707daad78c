"""What-if questions, answered on forks of a replica."""
