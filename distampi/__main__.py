from distampi.cli import main

main()
