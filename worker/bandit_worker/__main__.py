from bandit_worker.cli.main import main

main()
