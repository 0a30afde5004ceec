from foredraft_cli.main import main

main()
